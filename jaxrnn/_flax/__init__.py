"""What the NNX and Linen modules share: stacks and stand-ins."""
