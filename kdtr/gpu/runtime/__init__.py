"""What every launcher needs: arrays, streams, memory, compiling and launching."""
