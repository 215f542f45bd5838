"""The storage of the step types that need a table: batch, throttle and fetch."""
