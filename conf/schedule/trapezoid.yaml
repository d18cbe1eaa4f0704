name: trapezoid
