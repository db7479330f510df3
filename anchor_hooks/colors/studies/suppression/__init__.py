"""The suppression study's chapter of the report."""
