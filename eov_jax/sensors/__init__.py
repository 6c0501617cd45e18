"""From files to the pictures that the encoder sees, and their place on the map."""
