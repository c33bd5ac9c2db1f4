"""What all gRPC services of the control plane share: authentication, audit and paging."""
