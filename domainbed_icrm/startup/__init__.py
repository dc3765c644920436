"""What the start-up hook does: it patches DomainBed and wilds, and takes over their scripts."""
