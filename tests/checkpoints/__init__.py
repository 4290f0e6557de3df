"""Files written by earlier releases, and the script that writes them."""
