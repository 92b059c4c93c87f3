deltad_library(daemon_ctl common daemon_plan daemon_text proto)
deltad_program(deltactl daemon_ctl)
