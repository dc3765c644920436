"""The `domainbed-icrm` commands, one module each."""
