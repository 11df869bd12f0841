"""Audio and images, from a file to an encoder's input. All of it runs on the host."""
