# What the machine has. Each `has_` function answers for one need of a row, and on a no sets `lack`
# to the reason. A probe runs once, when a row first needs it, and adds to machine.txt.

# probe COMMAND…
probe() {
    local limit=120
    [ -z "$deadline" ] || limit=$((deadline - closing_seconds - SECONDS))
    ((limit <= 120)) || limit=120
    timeout --kill-after 2 $((limit > 0 ? limit : 1)) "$@" </dev/null 2>"$scratch/probe"
    local status=$?
    { echo "\$ $* (status $status)" && tail -n 40 "$scratch/probe"; } >>"$results/machine.txt"
    return $status
}

# The last line that the last probe wrote to its standard error.
probe_error() { grep -a . "$scratch/probe" | tail -n 1 | grep -a . || echo "it gave no answer"; }

describe_machine() {
    uname -a
    getconf GNU_LIBC_VERSION
    grep -E '^(PRETTY_NAME|MemTotal)' /etc/os-release /proc/meminfo
    echo "$(nproc) cores"
    df -h "$scratch"
    ! command -v nvidia-smi || timeout --kill-after 2 20 nvidia-smi
}

# gradmesh looks for NVIDIA's wheels beside the python3 on PATH, which may be only a wrapper.
find_wheels() {
    local sites code='import os, sys; print(":".join(p for p in sys.path if os.path.isdir(p + "/nvidia")))'
    command -v "$python" >/dev/null && sites=$(probe "$python" -c "$code") || return 0
    [ -z "$sites" ] || export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$sites
}

# A machine with no CUDA fails the check. Anything else that it lacks skips a row.
lack_verdict() { if [ "$1" = cuda ]; then echo FAILED; else echo SKIPPED; fi; }

has_cuda() {
    if [ -z "${card+known}" ]; then
        local found
        found=$(probe "$bin/bench" describe cuda) || why_no_card=$(probe_error)
        { read -r card; read -r card_gib; read -r second_card; } <<<"$found"
    fi
    lack=${why_no_card:-}
    [ -n "$card" ]
}

ask_doctor() {
    # Linux has no Metal, which spares doctor its trials of WGPU.
    [ -n "${doctor+known}" ] || doctor=$(probe env WGPU_BACKEND=metal "$bin/gradmesh" doctor)
}

has_bf16() {
    lack="the card is older than compute capability 8.0"
    ask_doctor
    [[ $doctor != *"capability 7."* ]]
}

# An older NCCL ignores NCCL_LAUNCH_ORDER_IMPLICIT, and gradmesh then keeps to one stream.
has_implicit_order() {
    lack="doctor names no version of NCCL"
    ask_doctor
    [[ $doctor =~ $'\n'nccl\ +([0-9]+)\.([0-9]+) ]] || return 1
    local major=${BASH_REMATCH[1]} minor=${BASH_REMATCH[2]}
    lack="the implicit order needs NCCL 2.26, and this is $major.$minor"
    ((major > 2 || minor >= 26))
}

has_two_cards() {
    lack="there is one card"
    [ "$second_card" = true ]
}

has_room_for_1b() {
    lack="a 1B model and its optimizer need 22 GiB, and the card has ${card_gib:-0}"
    ((${card_gib:-0} >= 22))
}

# The largest batch on which eager PyTorch, which needs the most, trains the 1B model.
has_batch_size() {
    if [ -z "$batch_size" ]; then
        has_cuda
        local gib=${card_gib:-0}
        batch_size=$((gib >= 72 ? 8 : gib >= 46 ? 4 : gib >= 34 ? 2 : 1))
        ! $small || batch_size=2
    fi
    export batch_size
}

# Puts the bundle's libraries on the search path: all of them, or those that the machine lacks.
add_bundled_libraries() {
    local known library
    known=$(PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null)
    mkdir -p "$scratch/lib"
    for library in "$bundle"/lib/*; do
        if $bundled_vulkan || [[ $known != *"${library##*/} ("* ]]; then
            ln -s "$library" "$scratch/lib"
            echo "using the bundle's ${library##*/}" >>"$results/machine.txt"
        fi
    done
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$scratch/lib
}

# A container's host often mounts NVIDIA's driver where the loaders do not look for its manifests,
# or mounts its libraries with none.
point_at_nvidia_driver() {
    local root vulkan= egl=${__EGL_VENDOR_LIBRARY_FILENAMES:-}
    for root in /usr/local/nvidia /run/opengl-driver /usr /etc; do
        [ ! -e "$root/lib64/libEGL_nvidia.so.0" ] || LD_LIBRARY_PATH+=:$root/lib64
        : "${vulkan:=$(ls "$root"/{,share/}vulkan/icd.d/nvidia_icd*.json 2>/dev/null | head -n 1)}"
        : "${egl:=$(ls "$root"/{,share/}glvnd/egl_vendor.d/*nvidia*.json 2>/dev/null | head -n 1)}"
    done
    local manifest='{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"%s}}\n'
    [ -n "$egl" ] || printf "$manifest" "" >"${egl:=$scratch/egl.json}"
    printf "$manifest" ', "api_version": "1.3.0"' >"$scratch/vulkan.json"
    export __EGL_VENDOR_LIBRARY_FILENAMES=$egl
    # The second is the driver's entry for machines with no display.
    vulkan_manifests=(${vulkan:+"$vulkan"} "$scratch/vulkan.json")
}

find_adapter() {
    local found
    found=$(VK_LOADER_DEBUG=error,warn probe "$bin/bench" describe wgpu) || why_no_adapter=$(probe_error)
    adapter=${found%%$'\n'*}
    [[ -n $adapter && $adapter != *"a software driver"* ]]
}

find_gpu_adapter() {
    add_bundled_libraries
    find_adapter && return
    # Whoever names a driver has the last word.
    [ -z "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ] || return
    local software=$adapter manifest
    point_at_nvidia_driver
    for manifest in "${vulkan_manifests[@]}"; do
        export VK_DRIVER_FILES=$manifest VK_ICD_FILENAMES=$manifest
        find_adapter && return
    done
    unset VK_DRIVER_FILES VK_ICD_FILENAMES
    adapter=$software
}

has_wgpu() {
    [ -n "${adapter+known}" ] || find_gpu_adapter
    export adapter
    lack=${why_no_adapter:-}
    [ -n "$adapter" ] || return 1
    lack="the only adapter is $adapter"
    $small || [[ $adapter != *"a software driver"* ]]
}

# Always true: it only makes the adapter visible, if there is one.
has_wgpu_or_not() { has_wgpu || true; }

has_pytorch() {
    if [ -z "${pytorch+known}" ]; then
        local code='import torch; print("GPU" if torch.cuda.is_available() else "CPU")'
        pytorch=$(probe "${peer_python[@]}" -c "$code") || why_no_pytorch="$python: $(probe_error)"
    fi
    lack=${why_no_pytorch:-"the PyTorch of $python has no GPU"}
    [[ $pytorch == *GPU ]] || { $small && [[ $pytorch == *CPU ]]; }
}
