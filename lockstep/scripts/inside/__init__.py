"""What runs in the script's process.

That process may have another Python, from 3.10, with torch and nothing else, or with another release of Lockstep. So
this package is loaded there under a private name, and imports only torch, the standard library and, relatively, itself.
"""
