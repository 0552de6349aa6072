"""Mesh a .geo script in a subprocess, because its options and errors persist in gmsh."""

import sys

import gmsh

from insonify_sims.fem.gmsh_session import open_gmsh_model

# SaveAll keeps cells that are in no physical group, so that validation can report them.
OUTPUT_OPTIONS = {"SaveAll": 1, "Binary": 1, "MshFileVersion": 4.1, "Format": 1}


def mesh_script(script_path: str, output_path: str) -> None:
    with open_gmsh_model():
        gmsh.merge(script_path)
        gmsh.model.mesh.generate(gmsh.model.getDimension())
        gmsh.model.mesh.setOrder(2)
        for option, value in OUTPUT_OPTIONS.items():
            gmsh.option.setNumber(f"Mesh.{option}", value)
        gmsh.write(output_path)


if __name__ == "__main__":
    try:
        mesh_script(*sys.argv[1:])
    except Exception as error:  # gmsh raises only the base class.
        sys.exit(str(error))
