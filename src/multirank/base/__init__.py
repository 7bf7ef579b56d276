"""What every other package needs: errors, a failure as data, and facts of this machine."""
