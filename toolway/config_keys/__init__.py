"""The keys of the config file, as the protos give them. The command line and the console both follow them."""
