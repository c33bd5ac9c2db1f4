"""What an API publishes: its files, their download, and the overlays that mend them."""
