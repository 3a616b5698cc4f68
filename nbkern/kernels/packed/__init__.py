"""What turns weights into codes, and codes into weights."""
