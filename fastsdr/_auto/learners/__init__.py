"""Learners: each fits directions jointly with a link function."""
