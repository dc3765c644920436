"""Downloading, unpacking and generating datasets, for `domainbed-icrm prepare`."""
