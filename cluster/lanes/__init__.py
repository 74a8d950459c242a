"""What runs in a lane's own process."""
