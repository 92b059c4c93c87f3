deltad_add_folders(*)
