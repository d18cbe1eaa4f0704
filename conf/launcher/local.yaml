name: local # in this process; a sweep's jobs one after another
