"""What is checked and chosen about a launch, before any weights load."""
