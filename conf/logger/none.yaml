name: none # local files only
