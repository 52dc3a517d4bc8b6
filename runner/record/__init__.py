"""The record of every run and trial: small versioned files in the results folder."""
