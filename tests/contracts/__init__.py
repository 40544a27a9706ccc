"""What is promised to users: public names, docs, saved formats and supported runtimes."""
