"""The faults that an experiment can inject, and their schedule."""
