"""What a function holds, what that costs, and how it runs."""
