"""`python -m jprim` runs the demo."""

from jprim._demo import race

if __name__ == "__main__":
    race.main()
