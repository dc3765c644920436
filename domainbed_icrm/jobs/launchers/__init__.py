"""Launchers: functions of a list of shell commands, as in DomainBed."""
