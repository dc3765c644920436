"""What adapts a trained model at test time, one file each."""
