"""What every other part uses: argument checks, seeding, devices, precision and files."""
