"""The only code that imports or patches DomainBed and wilds."""
