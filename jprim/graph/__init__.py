"""The graph that all passes edit."""
