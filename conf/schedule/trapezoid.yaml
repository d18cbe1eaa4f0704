name: trapezoid # the rate stays level, and falls to zero over schedule.cooldown
