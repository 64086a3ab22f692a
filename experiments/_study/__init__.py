"""What the experiments share. Nothing here is public."""
