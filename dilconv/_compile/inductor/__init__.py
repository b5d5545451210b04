"""What the compile backend adds to Inductor. Importing any of it imports Inductor."""
