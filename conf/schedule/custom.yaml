name: custom # the torch scheduler that schedule._target_ names
cooldown: null
