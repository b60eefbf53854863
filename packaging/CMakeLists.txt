# The plain units and the templates, which run one daemon for each GPU, come from the same two files.
function(make_units instance suffix title device_flag)
  string(REPLACE "@" "@%i" self "bulkhead${instance}")
  foreach(type service socket)
    configure_file(systemd/bulkhead.${type}.in units/bulkhead${instance}.${type} @ONLY)
  endforeach()
endfunction()

make_units("" "" "" "")
make_units("@" "-%i" " on GPU %i" " --device cuda:%i")
configure_file(systemd/bulkhead-devices.service units/bulkhead-devices.service COPYONLY)
