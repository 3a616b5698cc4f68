"""The product of a weight and a few vectors, which has a mainloop of its own."""
