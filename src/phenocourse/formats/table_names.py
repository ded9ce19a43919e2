"""Which file names in a directory the readers take for data."""

from pathlib import Path, PurePosixPath

from phenocourse.files.archives import File
from phenocourse.files.tables import PARQUET_ENDINGS, TABLE_ENDINGS
from phenocourse.formats import physionet2012, physionet2019
from phenocourse.formats.folder import tables_among
from phenocourse.formats.reader import format_of
from phenocourse.reading_options import ReadOptions

# The tables of each published schema, whether or not the reader uses them yet.
SCHEMA_TABLES = {
    "omop": """
        care_site cdm_source cohort cohort_definition concept concept_ancestor concept_class
        concept_relationship concept_synonym condition_era condition_occurrence cost death
        device_exposure domain dose_era drug_era drug_exposure drug_strength episode episode_event
        fact_relationship location measurement metadata note note_nlp observation
        observation_period payer_plan_period person procedure_occurrence provider relationship
        source_to_concept_map specimen visit_detail visit_occurrence vocabulary
    """,
    "mimic": """
        admissions callout caregiver caregivers chartevents cptevents d_cpt d_hcpcs d_icd_diagnoses
        d_icd_procedures d_items d_labitems datetimeevents diagnoses_icd drgcodes emar emar_detail
        hcpcsevents icustays ingredientevents inputevents inputevents_cv inputevents_mv labevents
        microbiologyevents noteevents omr outputevents patients pharmacy poe poe_detail
        prescriptions procedureevents procedureevents_mv procedures_icd provider services transfers
    """,
    "eicu": """
        admissiondrug admissiondx allergy apacheapsvar apachepatientresult apachepredvar
        careplancareprovider careplaneol careplangeneral careplangoal careplaninfectiousdisease
        customlab diagnosis hospital infusiondrug intakeoutput lab medication microlab note
        nurseassessment nursecare nursecharting pasthistory patient physicalexam respiratorycare
        respiratorycharting treatment vitalaperiodic vitalperiodic
    """,
}


def is_read_from_directory(directory: Path, relative_path: Path) -> bool:
    """Return whether a file, which need not exist, would be a table of the data in a directory.

    Parameters
    ----------
    directory
        A directory that `read` accepts.
    relative_path
        The file's path within `directory`.
    """
    name, path = relative_path.name, directory / relative_path
    file = File(name, PurePosixPath(relative_path), 0, lambda: path.open("rb"))
    if file.kind not in TABLE_ENDINGS and not physionet2019.is_record(name):
        return False
    match format_of(directory, None, ReadOptions()):
        case "physionet2012":
            return physionet2012.is_record(name)
        case "physionet2019":
            return physionet2019.is_record(name)
        case "meds":
            parents = {part.lower() for part in relative_path.parts[:-1]}
            is_data = "data" in parents or directory.name.lower() == "data"
            return "metadata" in parents or (is_data and file.kind in PARQUET_ENDINGS)
        case format if format in SCHEMA_TABLES:
            return any(table in SCHEMA_TABLES[format].split() for table in tables_among([file]))
        case _:
            return True
