/* One flat image, which begins with the address of its entry point. */
OUTPUT_FORMAT(binary)
SECTIONS {
    . = 0x100000;
    .image : { QUAD(start) *(.text*) *(.rodata*) *(.data*) *(.got*) *(.bss*) }
    /DISCARD/ : { *(.note*) *(.eh_frame) *(.comment) *(.init_array*) }
}
