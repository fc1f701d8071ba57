"""`make check-gpu`."""
