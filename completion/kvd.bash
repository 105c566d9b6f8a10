# Bash completion for kvd, kvctl and kvbench. The words come from each program's --help.

_kvd_offer() {
  mapfile -t COMPREPLY < <(compgen -W "$1" -- "$2")
}

# Prints the one of these commands that the command line already names, if any.
_kvd_command_given() {
  local word
  for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
    grep -xF -- "$word" <<<"$1" && return
  done
}

_kvd() {
  local program=$1 word=$2 previous=$3 help commands command
  help=$("$program" --help 2>/dev/null) || return

  case ${program##*/}:$previous in
    kvd:-o | kvd:--option)
      _kvd_offer "$(sed -nE '/^Settings/,$ s/^  ([a-z_.]+).*/\1=/p' <<<"$help")" "$word"
      compopt -o nospace 2>/dev/null
      return
      ;;
    *:-c | *:--config | *:-s | *:--server | *:--secret-file | *:--user | *:--trace) return ;;
    kvctl:cluster) [[ $word == -* ]] || { _kvd_offer 'wait remove replicas lease' "$word" && return; } ;;
    *:--dist) _kvd_offer 'uniform zipf sequential' "$word" && return ;;
    *:--workload) _kvd_offer 'a b c d f' "$word" && return ;;
    *:--buffers) _kvd_offer 'host gpu heap' "$word" && return ;;
  esac

  commands=$(sed -nE '/^Commands/,/^$/ s/^  ([a-z]+).*/\1/p' <<<"$help")
  if command=$(_kvd_command_given "$commands") && [[ $command ]]; then
    help=$("$program" "$command" --help 2>/dev/null)
  elif [[ $commands && $word != -* ]]; then
    _kvd_offer "$commands" "$word"
    return
  fi
  [[ $commands && $word != -* ]] ||
    _kvd_offer "$(grep -E '^ +-' <<<"$help" | grep -oE -- '--[a-z][a-z-]+' | sort -u)" "$word"
}

complete -o default -F _kvd kvd kvctl kvbench
