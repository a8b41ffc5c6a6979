"""Fixed set-ups with known answers, for the commands and for bench/."""
