"""What the operations share. It knows none of them."""
