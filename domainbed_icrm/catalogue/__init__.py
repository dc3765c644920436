"""What can be named: look-up across plugins and DomainBed, hyperparameters and presets."""
