"""Who is admitted when: schedules, the filters that they drive, and the clusters that result."""
