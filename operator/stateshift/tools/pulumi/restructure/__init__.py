"""N-to-M migrations of a subtree, which follow the rules of Pulumi's own state migrations."""
