"""What every recipe shares: the run's folder, its ranks, its steps and its log."""
