"""Networks, their files, and the arithmetic of training and scoring them."""
