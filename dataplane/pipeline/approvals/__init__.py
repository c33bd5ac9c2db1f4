"""What the approval step needs: the link to the control plane, and the words for agents and users."""
