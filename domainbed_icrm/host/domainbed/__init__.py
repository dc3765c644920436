"""Recognising a DomainBed checkout, and exchanging names and classes with it."""
