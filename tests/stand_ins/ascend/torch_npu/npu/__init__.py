selected = None


def is_available():
    return device_count() > 0


def device_count():
    return 2


def set_device(device):
    global selected
    selected = device
