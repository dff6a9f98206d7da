"""What was done to each image, the seal on its pixels, and every stored form of both."""
